"""`patch`: replaces the rotary embedding and the attention of one model instance. Start at `apply.py`."""
