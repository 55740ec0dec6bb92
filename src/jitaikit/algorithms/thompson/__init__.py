"""Linear Thompson sampling, as in HeartSteps V2 and Oralytics."""
