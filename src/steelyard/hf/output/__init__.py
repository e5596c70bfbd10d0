"""What Steelyard writes into a Trainer's output folder, and what of that the Trainer uploads."""
