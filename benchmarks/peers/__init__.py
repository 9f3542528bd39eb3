"""What an expert would write without Topwork. None of these imports it."""
