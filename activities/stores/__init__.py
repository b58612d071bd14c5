"""Where large payloads and transcript segments are kept."""
