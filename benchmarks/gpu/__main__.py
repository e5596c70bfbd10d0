import sys

from benchmarks.gpu.races import main

sys.exit(main())
