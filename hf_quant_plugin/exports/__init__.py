"""`export`, and its writers of other tools' files."""
