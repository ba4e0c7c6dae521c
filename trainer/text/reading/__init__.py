"""From files to examples. Nothing here knows of tokens."""
