"""Users' texts and chats, for calibration and evaluation alike."""
