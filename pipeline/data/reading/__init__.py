"""From files and Hub data sets to records, and from records to examples."""
