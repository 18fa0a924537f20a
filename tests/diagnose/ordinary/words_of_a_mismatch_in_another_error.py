raise ValueError("unknown device type 'tpu'")
