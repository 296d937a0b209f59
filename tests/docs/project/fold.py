import sys

print("fold", int(sys.argv[1]))
