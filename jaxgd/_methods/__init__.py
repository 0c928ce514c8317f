"""The methods. Each is told how a trial point turned out, and proposes the next."""
