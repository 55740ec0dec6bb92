"""The monitor's false alarms on healthy synthetic trials, and its detection delay on incidents."""

import pandas as pd
from support.monitor_incidents import (
    INCIDENTS,
    measure_detection_delay,
    simulate_healthy_trial,
    simulate_incident_trial,
)

import jitaikit

HEALTHY_SEEDS, INCIDENT_SEEDS = range(1000, 1100), range(1, 11)

if __name__ == "__main__":
    findings = [jitaikit.monitor(*simulate_healthy_trial(seed)).findings for seed in HEALTHY_SEEDS]
    red_count = sum((table["level"] == "red").any() for table in findings)
    print("healthy trials with a red finding:", red_count)
    print(pd.concat(findings).groupby(["level", "check"]).size() / len(findings))
    for name in INCIDENTS:
        delays = [
            measure_detection_delay(name, *simulate_incident_trial(name, seed))
            for seed in INCIDENT_SEEDS
        ]
        print(f"{name}: found in {sum(delay <= 2 for delay in delays)} of {len(delays)}")
