// Preloaded into every emulated process. Mooncake's C++ listens on every interface, whatever address it is given.
// Its calls, and no others, are kept on loopback here.
#pragma GCC optimize("no-exceptions")  // or it would load the system's libstdc++ ahead of a program's own
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool is_mooncake(void* caller) {
  Dl_info library;
  return dladdr(caller, &library) && strstr(library.dli_fname, "/mooncake");
}

// A bind() or connect() in which "any address" means loopback, and any other address is refused.
static int on_loopback(long call, int socket, const sockaddr* address, socklen_t length) {
  if (address->sa_family == AF_INET) {
    sockaddr_in own = *reinterpret_cast<const sockaddr_in*>(address);
    if (own.sin_addr.s_addr == INADDR_ANY) own.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    if (ntohl(own.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET) return syscall(call, socket, &own, sizeof own);
  } else if (address->sa_family != AF_INET6) {
    return syscall(call, socket, address, length);
  }
  errno = EADDRNOTAVAIL;  // for IPv6 too, after which Mooncake tries IPv4
  return -1;
}

extern "C" {
int mooncake_stays_on_loopback = 1;  // for mooncake.py to find

int bind(int socket, const sockaddr* address, socklen_t length) noexcept {
  if (is_mooncake(__builtin_return_address(0))) return on_loopback(SYS_bind, socket, address, length);
  return syscall(SYS_bind, socket, address, length);
}

int connect(int socket, const sockaddr* address, socklen_t length) {
  if (is_mooncake(__builtin_return_address(0))) return on_loopback(SYS_connect, socket, address, length);
  return syscall(SYS_connect, socket, address, length);
}
}
