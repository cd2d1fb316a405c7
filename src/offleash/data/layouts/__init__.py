"""Working out what the columns of a user's file mean, for every command."""
