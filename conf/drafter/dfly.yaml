kind: dfly
