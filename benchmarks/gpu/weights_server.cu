// weights_server COUNT PORT: weights_server.py in CUDA C. nvcc links the CUDA runtime statically.
#include <arpa/inet.h>
#include <cuda_bf16.h>
#include <curand_kernel.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include <chrono>
#include <string>
#include <vector>

constexpr size_t NUMBERS = 4096 * 8192;
constexpr int BLOCKS = 1024, THREADS = 256;
constexpr double RATE_SECONDS = 0.2;

#define EACH(i, step) \
  for (size_t i = (blockIdx.x * THREADS + threadIdx.x) * step; i < NUMBERS; i += BLOCKS * THREADS * step)

__global__ void draw(__nv_bfloat16 *weight, int seed) {
  curandStatePhilox4_32_10_t state;
  curand_init(seed, blockIdx.x * THREADS + threadIdx.x, 0, &state);
  EACH(i, 1) weight[i] = 0.02f * curand_normal(&state);
}

__global__ void add_bits(const __nv_bfloat16 *weight, size_t step, unsigned long long *total) {
  unsigned sum = 0;
  EACH(i, step) sum += __bfloat16_as_ushort(weight[i]);
  sum = __reduce_add_sync(~0u, sum);
  if (threadIdx.x % 32 == 0) atomicAdd(total, sum);
}

static std::vector<__nv_bfloat16 *> weights;
static unsigned long long *total;

static void check(cudaError_t status) {
  if (status) fprintf(stderr, "%s\n", cudaGetErrorString(status)), _exit(1);
}

static unsigned long long sum_of_every(size_t step) {
  unsigned long long sum;
  check(cudaMemset(total, 0, sizeof sum));
  for (auto weight : weights) add_bits<<<BLOCKS, THREADS>>>(weight, step, total);
  check(cudaMemcpy(&sum, total, sizeof sum, cudaMemcpyDeviceToHost));
  return sum;
}

static double rate() {
  auto began = std::chrono::steady_clock::now();
  for (int passes = 1;; passes++) {
    sum_of_every(1);
    std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - began;
    if (seconds.count() > RATE_SECONDS) return passes / seconds.count();
  }
}

int main(int count, char **words) {
  if (count != 3) return 2;
  weights.resize(atoi(words[1]));
  check(cudaMalloc(&total, sizeof *total));
  for (size_t i = 0; i < weights.size(); i++) {
    check(cudaMalloc(&weights[i], 2 * NUMBERS));
    draw<<<BLOCKS, THREADS>>>(weights[i], i);
  }
  sum_of_every(1);

  sockaddr_in address = {AF_INET, htons(atoi(words[2])), {htonl(INADDR_LOOPBACK)}};
  int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
  setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (bind(listener, (sockaddr *)&address, sizeof address) || listen(listener, 64)) return 3;
  for (;;) {
    char request[4096] = "";
    int client = accept(listener, NULL, NULL);
    if (recv(client, request, sizeof request - 1, 0) > 0) {
      std::string body = "[" + (strstr(request, " /result ") ? std::to_string(sum_of_every(128))
                                : strstr(request, " /rate ") ? std::to_string(rate())
                                                             : "") + "]";
      std::string answer = "HTTP/1.0 200 OK\r\nContent-Length: " + std::to_string(body.size()) +
                           "\r\n\r\n" + body;
      send(client, answer.data(), answer.size(), MSG_NOSIGNAL);
    }
    close(client);
  }
}
