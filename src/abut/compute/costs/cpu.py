"""The constants of the CPU's cost models. Times are in cycles of one core."""

# What the processor does.
PRODUCTS_PER_CYCLE = 2  # vector multiply-adds, and as many vector loads
PRODUCT_LATENCY = 4
LEAST_BYTES_PER_CYCLE = 4  # from memory, for one of many threads
UNHIDDEN_SHARE = 0.25  # of the shorter of multiplying and fetching, which the longer does not hide

# Fitted to timings of random layers by benchmarks/fit_cpu_costs.py.
LOAD_CYCLES = 0.05  # what a load adds to a register tile, beside the products that hide it
BROADCAST_CYCLES = 0.6  # to load one element into every lane
FETCH_CYCLES_PER_BYTE = 0.023  # what prefetching leaves of the wait for another cache
CHUNK_CYCLES_PER_BYTE = 0.03  # what sparse tiles wait on top of that, for a chunk of weights
PIXEL_CYCLES = 0.1  # to fetch one channel of a pixel that another core may have made
PARTIAL_CYCLES = 3.7  # to put one vector of a sparse tile's sums away, and fetch it again
MASK_CYCLES = 2.0  # to find the zeros in one vector
INPUT_CYCLES = 7.2  # of Winograd's input transform, for one vector at one point
SPILL_CYCLES = 10.0  # more, where a core's cache cannot hold its results
OUTPUT_CYCLES = 5.1  # of the output transform
WEIGHT_CYCLES = 4.0  # to transform one vector of weights for one point
MEMORY_BYTES_PER_CYCLE = 11.0  # for all threads together; weights seldom stay in any cache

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
SCRATCH_SHARE = 0.5  # of a core's cache, that a block's transformed inputs can count on
CHUNK_SHARE = 0.75  # of the first cache, for the weights that sparse tiles read
ROUNDING_ROWS = 128  # beyond which weights in 16 bits save less than it costs to widen them

# Dot products of bytes and of bfloat16. These are estimates from profiles, and are not fitted.
DOT_GAIN = 2.0  # of AVX-512's bfloat16 dot product over direct convolution in float32
AMX_CYCLES = 1 / 16  # for one vector of sums and one word of terms
DOT_FETCH_CYCLES_PER_BYTE = 0.06  # of weights
DOT_TASK_CYCLES = 150
DOT_EPILOGUE_CYCLES = 3  # for each vector
STAGING_CYCLES = 0.05  # to copy a byte into a patch
PROLOGUE_CYCLES = 0.02  # more, for each term of a prologue

# Pools.
PASS_TAPS = 16  # take as long as another pass over a map

# Bands.
BAND_SHARE = 0.75  # of the threads' own caches, for a band
LEAST_EXCESS = 10  # a map fewer times that large does as well in the shared cache
MOST_REPEATED = 0.15  # of a map's rows: those at a band's edge are made for both its neighbours
