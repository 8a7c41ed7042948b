//! Downloads and decrypts the files of a prompt. Their bytes are passed on as they are.

use sotto_common::body::BodyError;

use super::{Delegation, Step, Stop, Worker};
use crate::{
    homeserver,
    model::{
        Private,
        attachment::{Attachment, MAX_ATTACHED_BYTES, MAX_ATTACHMENTS},
        catalogue,
        file::{File, FilePolicy, FileProblem},
        retries::Cause,
    },
    retry::RetryReason,
};

/// About three seconds of backoff, after which a file on a server that does not answer is given up.
const MAX_FAILED_DOWNLOADS: u32 = 5;

impl Worker {
    /// All of them or none. `others` are in the same request, and count towards its bounds.
    pub(super) async fn fetch(
        &self,
        attachments: Vec<Attachment>,
        others: &[File],
        policy: &FilePolicy,
    ) -> Step<Vec<File>> {
        let refuse = |name: &Private<String>, problem: FileProblem| {
            Stop::Refuse((&problem).into(), Private(catalogue::file_problem(&name.0, &problem, policy)))
        };
        if let Some(one_too_many) = attachments.get(MAX_ATTACHMENTS.saturating_sub(others.len())) {
            return Err(refuse(&one_too_many.name, FileProblem::TooMany));
        }
        let mut files = Vec::new();
        for attachment in attachments {
            let name = attachment.name.clone();
            let admitted = self.download(attachment, policy).await?.and_then(|file| policy.admit(file));
            files.push(admitted.map_err(|problem| refuse(&name, problem))?);
            if others.iter().chain(&files).map(|file| file.bytes.0.len()).sum::<usize>() > MAX_ATTACHED_BYTES {
                return Err(refuse(&name, FileProblem::TooMany));
            }
        }
        Ok(files)
    }

    async fn download(&self, attachment: Attachment, policy: &FilePolicy) -> Step<Result<File, FileProblem>> {
        let (Delegation { homeserver, sidecar, .. }, Attachment { url, encryption, name, media_type }) =
            (&*self.stage, attachment);
        let downloaded = match homeserver.download(&self.job.work.mention.ghost_mxid, &url.0, policy.max_bytes).await {
            Ok(Some(bytes)) => bytes,
            Err(homeserver::Error::Body(BodyError::TooLarge(_))) => return Ok(Err(FileProblem::TooLarge)),
            Err(error) if !error.is_final() && self.job.lease.retries.count(Cause::Download) < MAX_FAILED_DOWNLOADS => {
                return Err(RetryReason::Other(Cause::Download, error.to_string()).into());
            }
            Ok(None) | Err(_) => return Ok(Err(FileProblem::Unavailable)),
        };
        let bytes = match (encryption, sidecar) {
            (None, _) => Private(downloaded),
            (Some(_), None) => return Ok(Err(FileProblem::Unavailable)),
            (Some(key), Some(sidecar)) => match sidecar.open_attachment(downloaded, &key).await {
                Err(error) if error.is_final() => return Ok(Err(FileProblem::Damaged)),
                opened => opened?,
            },
        };
        Ok(Ok(File { name, media_type, bytes }))
    }
}
