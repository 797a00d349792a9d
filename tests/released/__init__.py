"""What the released commit, d0f4a44, offered and wrote. The files here are never regenerated."""
