"""What a run with `checkpoint.uri` survives, against an S3 server on loopback."""
