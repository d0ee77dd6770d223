"""The constants of the CPU's cost models. Times are in cycles of one core."""

# What the processor does.
PRODUCTS_PER_CYCLE = 2  # vector multiply-adds, and as many vector loads
PRODUCT_LATENCY = 4
LEAST_BYTES_PER_CYCLE = 4  # from memory, for one of many threads

# Fitted to timings of random layers by benchmarks/fit_cpu_costs.py.
LOAD_CYCLES = 0.1  # what a load adds to a register tile, beside the products that hide it
BROADCAST_CYCLES = 1.0  # to load one element into every lane
FETCH_CYCLES_PER_BYTE = 0.03  # what prefetching leaves of the wait for another cache
PIXEL_CYCLES = 0.1  # to fetch one channel of a pixel that another core may have made
PARTIAL_CYCLES = 3.0  # to put one vector of a sparse tile's sums away, and fetch it again
MASK_CYCLES = 2.0  # to find the zeros in one vector
TRANSFORM_CYCLES = 4.0  # of Winograd, for one vector at one point, in or out
WEIGHT_CYCLES = 4.0  # to transform one vector of weights for one point
MEMORY_BYTES_PER_CYCLE = 12.0  # for all threads together; weights seldom stay in any cache

# What is assumed of data. Trained networks mostly have fewer values, and untrained ones more.
DENSITY = 0.5  # the share of a ReLU's results that are not zero

# What a choice has to save. Speed is not worth any amount of memory or compiling.
CHANGE_COST = 1.06  # a factor on the time of a panel of unusual width, which needs another kernel
SPARSE_COST = 1.08  # likewise of skipping zeros, which loses a little where there are none
GROWTH_PRICE = 0.08  # cycles for each byte that the first form of a layer's weights adds,
LARGE_GROWTH = 3 << 20  # if it adds this many
COPY_PRICE = 0.2  # cycles for each byte of another form
MOST_FORMS = 2

# Blocks of rows.
SMALL_BLOCK = 96  # pixels, where the weights stay in a core's cache
IMAGE_SPAN = 192  # pixels of one row, whose few channels are copied
SPARSE_BLOCK = 256  # pixels, whose unfinished sums have to stay there too
WINOGRAD_BLOCKS = 12, 24, 36  # patches: the fewest and the most beside cached weights; without
FEW_TILES = 8  # of an open number of rows, which stay in one block
WIDENING_ROWS = 32  # from which a task widens 16-bit weights once, instead of in each tile
CHUNK_SHARE = 0.75  # of the first cache, for the weights that sparse tiles read

# Pools.
PASS_TAPS = 16  # take as long as another pass over a map

# Bands.
BAND_SHARE = 0.75  # of the threads' own caches, for a band
LEAST_EXCESS = 10  # a map fewer times that large does as well in the shared cache
MOST_REPEATED = 0.15  # of a map's rows: those at a band's edge are made for both its neighbours
