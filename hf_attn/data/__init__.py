"""From files to records, and from records to tokens and labels."""
