"""The cluster's PostgreSQL database: its members, their leases and what each owns."""
