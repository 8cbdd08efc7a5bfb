/* Calls into MuJoCo so that its errors come back as a message instead of ending the process.
 *
 * MuJoCo's error handler must not return, so ours jumps back to the guarded call. Outside such a call, on any
 * thread, messages go to the handler that was there before.
 */
#include <setjmp.h>
#include <string.h>

#ifdef _MSC_VER
#define THREAD_LOCAL __declspec(thread)
#else
#define THREAD_LOCAL _Thread_local
#endif

#define MESSAGE_SIZE 1024
#define LEVEL_ERROR 3

/* How mjLogMessage begins. */
typedef struct {
    int level;
    int topic;
    char subject[MESSAGE_SIZE];
} LogMessage;
typedef void (*LogHandler)(const LogMessage*);

static LogHandler earlier_handler;
static THREAD_LOCAL jmp_buf* landing;
static THREAD_LOCAL char* failure;

static void on_message(const LogMessage* message) {
    if (!landing) {
        if (earlier_handler) earlier_handler(message);
    } else if (message->level == LEVEL_ERROR) {
        memcpy(failure, message->subject, MESSAGE_SIZE - 1);
        longjmp(*landing, 1);
    }
}

/* Each module that includes this file has a handler of its own. Installed twice, two would call each other for ever. */
static void install_guard(size_t set_log_handler) {
    static int installed;
    if (!installed) earlier_handler = ((LogHandler(*)(LogHandler))set_log_handler)(on_message);
    installed = 1;
}

/* Runs work(argument). After an error, returns 0 with its text in `message`. */
static int guarded(void (*work)(void*), void* argument, char* message) {
    jmp_buf here;
    failure = message;
    if (setjmp(here)) {
        landing = NULL;
        return 0;
    }
    landing = &here;
    work(argument);
    landing = NULL;
    return 1;
}
