"""`export`, and the writers of other tools' files."""
