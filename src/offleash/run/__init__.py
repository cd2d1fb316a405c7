"""What a run stores beside its logs, and whether a stored run or samples file may go on."""
