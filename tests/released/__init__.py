"""What released commits wrote, which every later one must open. It is never regenerated."""
