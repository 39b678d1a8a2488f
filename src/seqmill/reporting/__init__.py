"""`report.html`: one page about one run or several, made from their folders alone."""
