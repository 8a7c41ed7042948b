//! Which Matrix users are this installation's ghosts.

/// The default start of a ghost's localpart.
pub const DEFAULT_GHOST_PREFIX: &str = "agent-";

/// True in the creation event of a room that a ghost has made to compare emoji in. Such a room takes no prompts.
pub const VERIFICATION_ROOM_KEY: &str = "sotto.verification";

/// The users `@<prefix>*:<server>`, which the registration reserves.
#[derive(Clone, Debug)]
pub struct Namespace {
    /// The start of every ghost's localpart.
    pub prefix: String,
    /// The homeserver's name.
    pub server: String,
}

impl Namespace {
    /// The user ID of the agent called `name`.
    pub fn ghost(&self, name: &str) -> String {
        format!("@{}{name}:{}", self.prefix, self.server)
    }

    /// The agent's name, if `user` is a ghost.
    pub fn name_of<'a>(&self, user: &'a str) -> Option<&'a str> {
        let (localpart, server) = user.strip_prefix('@')?.split_once(':')?;
        localpart.strip_prefix(&self.prefix).filter(|_| server == self.server)
    }

    /// Whether `user` is a ghost.
    pub fn contains(&self, user: &str) -> bool {
        self.name_of(user).is_some()
    }
}

/// Checks an agent's name or the ghost prefix, which are safe in a user ID, a file name and a command.
pub fn check_name(name: &str) -> Result<(), &'static str> {
    let allowed = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_');
    if (1..=64).contains(&name.len()) && name.bytes().all(allowed) {
        Ok(())
    } else {
        Err("use 1 to 64 of a-z, 0-9, `-` and `_`")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lookalike_on_another_server_is_no_ghost() {
        let namespace = Namespace { prefix: "agent-".into(), server: "example.org".into() };
        assert_eq!(namespace.name_of("@agent-a:example.org"), Some("a"));
        for user in ["@agent-a:example.org.evil", "@agent-a:evil:example.org", "@xagent-a:example.org"] {
            assert!(!namespace.contains(user), "{user}");
        }
    }
}
