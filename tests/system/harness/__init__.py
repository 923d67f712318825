"""Support code for the system tests and benchmarks: processes, sites, fleets and oracles."""
