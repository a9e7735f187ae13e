"""Files: writing ours atomically, telling them from others', and opening others' safely."""
