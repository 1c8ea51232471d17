"""Chat templates and tool-call syntax: from messages to token ids, and back."""
