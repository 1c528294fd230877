// Each fault's line ends with the name of its kernel.

__global__ void read_past_end(const float* in, float* out) {
  out[threadIdx.x] = in[threadIdx.x + 1];  // read_past_end
}

__global__ void write_before_start(const float* in, float* out) {
  out[int(threadIdx.x) - 1] = 1;  // write_before_start
}

__global__ void write_far_away(const float* in, float* out) {
  out[size_t(1) << 40] = 1;  // write_far_away
}

__global__ void write_to_const(const float* in, float* out) {
  const_cast<float*>(in)[0] = 1;  // write_to_const
}

__global__ void atomic_past_end(const float* in, float* out) {
  atomicAdd(out + 64, 1);  // atomic_past_end
}

__global__ void misaligned(const float* in, float* out) {
  const float4 four = *reinterpret_cast<const float4*>(in + 1);  // misaligned
  out[threadIdx.x] = four.x + four.w;
}

__global__ void shared_past_end(const float* in, float* out) {
  __shared__ float first[63], second[64];
  float* volatile pointer = first;
  pointer[threadIdx.x] = second[0];  // shared_past_end
}

__global__ void dynamic_past_end(const float* in, float* out) {
  extern __shared__ float tile[];
  tile[threadIdx.x] = 1;  // dynamic_past_end
}

__global__ void local_past_end(const float* in, float* out) {
  float local[4] = {};
  out[threadIdx.x] = local[threadIdx.x];  // local_past_end
}

__global__ void skipped_barrier(const float* in, float* out) {
  if (threadIdx.x < 16) __syncthreads();  // skipped_barrier
}

__global__ void two_barriers(const float* in, float* out) {
  if (threadIdx.x < 16)
    __syncthreads();
  else
    __syncthreads();  // two_barriers
}

__global__ void skipped_shuffle(const float* in, float* out) {
  if (threadIdx.x % 32 < 16) out[threadIdx.x] = __shfl_xor_sync(0xffffffff, 1.0f, 1);  // skipped_shuffle
  __syncthreads();
}

__global__ void missing_barrier(const float* in, float* out) {
  __shared__ float tile[64];
  tile[threadIdx.x] = in[threadIdx.x];  // missing_barrier
  out[threadIdx.x] = tile[63 - threadIdx.x];
}

__global__ void last_writer_wins(const float* in, float* out) {
  out[5] = threadIdx.x;  // last_writer_wins
}

__global__ void failed_assert(const float* in, float* out) {
  assert(threadIdx.x < 40);  // failed_assert
}

__global__ void endless(const volatile float* in, float* out) {
  while (in[0] == 0) continue;  // endless
}

__device__ __attribute__((noinline)) float deeper(const volatile float* above) {
  volatile float here[256] = {*above};
  return deeper(here) + here[1];
}
__global__ void stack_overflow(const float* in, float* out) { out[0] = deeper(in); }

__global__ void mask_of_32(const float* in, float* out) {
  out[threadIdx.x] = __shfl_xor_sync(0xffffffff, in[threadIdx.x], 1);  // mask_of_32
}

// Right only where a warp is 32 wide: lane 0 of each group of 32 should get that group's first value.
__global__ void first_of_32(const float* in, float* out) {
  out[threadIdx.x] = __shfl_sync(~0ull, in[threadIdx.x], 0);
}

__global__ void shift_left(const float* in, float* out) {
  const float value = in[threadIdx.x];
  __syncthreads();
  out[threadIdx.x] = value;
}

__global__ void divide_by_zero(const float* in, float* out) {
  out[0] = 5 / int(in[0]);  // divide_by_zero
}

__global__ void shared_written_twice(const float* in, float* out) {
  __shared__ float winner;
  winner = threadIdx.x;  // shared_written_twice
  __syncthreads();
  out[threadIdx.x] = winner;
}
