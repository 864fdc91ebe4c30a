kind: dspark
