"""What runs beside torch. It needs only torch 2.4 and Python 3.9."""
