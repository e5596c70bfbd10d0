"""What a run shows: report.html, the model card, the data summary, and tables for the terminal."""
