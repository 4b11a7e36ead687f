"""Users' texts and chats, for calibration and evaluation alike.

`reader.read_data` is the one way in, and needs no model. `samples` and `sequence` turn its records into tokens.
"""
