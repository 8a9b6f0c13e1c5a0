"""SummaryWriter, and what it needs to take the values of any framework."""
