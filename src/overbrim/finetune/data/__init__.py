"""From files to records, and from records to tokens. Nothing here holds a whole file."""
