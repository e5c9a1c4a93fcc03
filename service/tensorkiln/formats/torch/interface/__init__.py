"""What a model takes. A script does not say, so that is found by clues, guesses and trials."""
