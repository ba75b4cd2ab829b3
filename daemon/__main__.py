import sys

from nightdesk.daemon.main import main

sys.exit(main(sys.argv[1:]))
