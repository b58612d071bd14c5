"""The payload store, which holds large payloads, large results and transcript segments."""
