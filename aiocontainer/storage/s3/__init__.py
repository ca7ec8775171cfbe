"""S3 and compatible stores. botocore finds the settings and signs; the shared transport moves the bytes."""
