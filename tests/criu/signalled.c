// Handles SIGUSR1 on an alternate stack that is full of old data, and then prints a second line.
#include <signal.h>
#include <string.h>
#include <unistd.h>

static char memory[1 << 20];
static volatile sig_atomic_t received;

static void note(int number) {
    received = number;
}

int main(void) {
    memset(memory, 'x', sizeof memory);
    sigaltstack(&(stack_t){.ss_sp = memory, .ss_size = sizeof memory}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = note, .sa_flags = SA_ONSTACK}, NULL);
    if (write(1, "ready\n", 6) < 0) return 1;
    while (!received) usleep(1000);
    return write(1, "handled\n", 8) < 0;
}
