//! `--windows-service`: the service control manager starts and stops the process.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use ovnkube_rs::Config;
use tokio_util::sync::CancellationToken;
use windows_service::service::{
    ServiceControl, ServiceControlAccept, ServiceExitCode, ServiceState, ServiceStatus, ServiceType,
};
use windows_service::service_control_handler::{self, ServiceControlHandlerResult};
use windows_service::{define_windows_service, service_dispatcher};

/// Windows ignores this name for a service with its own process, so the service may be installed
/// under any name.
const NAME: &str = "ovnkube-rs";

define_windows_service!(entry, serve);

/// Returns once the service has stopped.
pub fn run() -> ExitCode {
    match service_dispatcher::start(NAME, entry) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let error = anyhow::Error::from(error);
            eprintln!(
                "ovnkube-rs: --windows-service is only for a service's command line: {error:#}"
            );
            ExitCode::FAILURE
        }
    }
}

fn serve(_start_parameters: Vec<OsString>) {
    let stop = CancellationToken::new();
    let stopper = stop.clone();
    let handler = move |control| match control {
        ServiceControl::Stop | ServiceControl::Shutdown => {
            stopper.cancel();
            ServiceControlHandlerResult::NoError
        }
        ServiceControl::Interrogate => ServiceControlHandlerResult::NoError,
        _ => ServiceControlHandlerResult::NotImplemented,
    };
    let Ok(manager) = service_control_handler::register(NAME, handler) else {
        return;
    };
    let report = |current_state, controls_accepted, exit_code| {
        // If the manager is not listening, there is nobody else to tell.
        let _ = manager.set_service_status(ServiceStatus {
            service_type: ServiceType::OWN_PROCESS,
            current_state,
            controls_accepted,
            exit_code,
            checkpoint: 0,
            wait_hint: Duration::ZERO,
            process_id: None,
        });
    };
    let stoppable = ServiceControlAccept::STOP | ServiceControlAccept::SHUTDOWN;
    report(ServiceState::Running, stoppable, ServiceExitCode::NO_ERROR);
    // Windows calls this function with no context, so the settings are read a second time.
    let config = Config::from_args(std::env::args_os().skip(1));
    let exit_code = match config.map(|config| super::run_until(config, stop)) {
        Ok(ExitCode::SUCCESS) => ServiceExitCode::NO_ERROR,
        _ => ServiceExitCode::ServiceSpecific(1),
    };
    report(
        ServiceState::Stopped,
        ServiceControlAccept::empty(),
        exit_code,
    );
}
