"""Which records are one conversation, and which of them each reply belongs to."""
