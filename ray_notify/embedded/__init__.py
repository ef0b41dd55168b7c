"""Runs Postgres, Redis and Ray on this machine."""
