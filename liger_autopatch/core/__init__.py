"""What every feature is built on. Nothing here knows any one operation."""
