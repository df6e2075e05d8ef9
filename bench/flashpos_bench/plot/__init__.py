"""`flashpos plot`: figures of position encodings and of saved results."""
