"""Commands for users, quotas, policies, backups and simulation."""
