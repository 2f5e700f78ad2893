"""Who the members are, the judge of their health, and how to take out or write one."""
