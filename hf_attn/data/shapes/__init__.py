"""From a record, in the layout of any tool, to a conversation, a text or token ids."""
