"""What is kept: raw replies, results, decisions, the catalogue of metrics, and the store."""
