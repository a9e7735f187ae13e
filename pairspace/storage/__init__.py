"""Files: writing ours atomically, telling them from others', and fetching and opening others' safely."""
