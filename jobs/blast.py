"""Runs a campaign as a Ray job: `ray job submit -- python jobs/blast.py TEMPLATE --name NAME --audience all`.

It takes the options of `ray-notify blast`, asks for no confirmation, and uses the settings that the cluster runs with.
"""

from ray_notify.cli.blast import inside_job

if __name__ == "__main__":
    inside_job()
